"""What the top-level modules are built on. docs/architecture.md is the map."""
