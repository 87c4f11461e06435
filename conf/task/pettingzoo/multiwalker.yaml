# Three walkers carry a package; one team. It needs: pip install 'pettingzoo[sisl]'
kwargs: {}
