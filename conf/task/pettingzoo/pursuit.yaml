# Eight pursuers surround evaders on a grid; one team. Each sees a 7 x 7 x 3 image.
kwargs: {}
