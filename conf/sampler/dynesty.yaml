kind: dynesty
live_points: 300
method: rwalk
