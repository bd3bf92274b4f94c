categories: all
split: all
limit: null
prompt: leaderboard
