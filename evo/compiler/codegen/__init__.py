"""A small typed builder over LLVM's IR, and the way from that IR to an image that can be run."""
