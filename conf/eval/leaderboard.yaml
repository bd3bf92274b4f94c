categories: all
split: all
limit: null
