"""Writes the Modelfile with which Ollama gives a model the prompts of training."""
