"""All that only stored runs and adapters of earlier releases need. Only the code that loads those imports it."""
