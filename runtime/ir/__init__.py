"""The intermediate representation: `Graph`, its SSA form, the builder and shape inference."""
