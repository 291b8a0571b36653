# Built in, so nothing is downloaded: English text, or short exercises under finetune=sft.
name: demo
