use_dora: true
