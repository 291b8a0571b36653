"""From a LLaMA-Factory config, with its dataset_info.json, to a draft."""
