"""Training under a loss scale: finding overflows, skipping their steps, and stepping fp16 parameters in fp32."""
