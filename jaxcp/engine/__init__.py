"""The engine: the weights, the optimizer and the compiled programs on a mesh. Nothing here prints or writes a file."""
