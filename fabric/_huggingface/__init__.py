"""Loading pretrained weights, and exporting a model as its own library reads it.

`load_raw` begins in `load`, and `save_pretrained` in `export`, whose helpers are the files named `export_*`. Both ask
the model's library for names (`transformers_names`, and peft), and show it a `plain_copy` of the model.
"""
