name: hermes
