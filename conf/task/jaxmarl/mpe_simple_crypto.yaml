# Alice tells Bob a secret, while Eve listens.
teams: [[eve], [alice, bob]]
