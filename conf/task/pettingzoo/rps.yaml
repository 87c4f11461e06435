# Rock, paper, scissors.
teams: [[player_0], [player_1]]
