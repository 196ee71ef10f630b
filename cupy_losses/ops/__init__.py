"""The public ops, by family. Each is built from the engine, and never from another op."""
