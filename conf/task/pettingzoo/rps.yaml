# Rock, paper, scissors. Both players are one group: use an algorithm with a return per agent.
kwargs: {}
