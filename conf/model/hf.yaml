# A Hugging Face model: its shape, weights and tokenizer come from `path`, a folder or hub id.
name: hf
path: null
