"""Remote devices: models on servers that speak the Open Inference Protocol (KServe v2)."""
