"""Loading pretrained weights, and exporting a model as its own library reads it."""
