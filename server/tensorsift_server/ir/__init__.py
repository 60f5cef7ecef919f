"""The intermediate representation: types, values, and the definition of an op."""
