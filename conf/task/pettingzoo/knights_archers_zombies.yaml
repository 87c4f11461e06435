# Archers and knights against scripted zombies; one team. Agents die.
kwargs: {}
