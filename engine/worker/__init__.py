"""One worker. It is the same whether an executor runs it in a process or in a thread."""
