"""The front end for plain PyTorch loops, Fabric and Accelerate. A step is a block of the user's statements."""
