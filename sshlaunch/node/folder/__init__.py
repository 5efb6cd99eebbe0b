"""The folders in which jobs run: their code, their outputs, and who may use them."""
