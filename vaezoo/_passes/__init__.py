"""One pass of an encoder or decoder over a whole input: how it is cut up, and by which route it runs."""
