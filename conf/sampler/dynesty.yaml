kind: dynesty
live_points: 300
method: rwalk
guided: true  # false starts from the prior, as the paper does, and can lose the highest maximum
