"""The intermediate representation: tensor statements, closed under differentiation."""
