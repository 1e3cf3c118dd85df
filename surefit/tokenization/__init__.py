"""What train_tokenizer.py needs around its training: flags, the corpus, and the result."""
