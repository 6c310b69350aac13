"""From documents to a model that knows them: study material, training and recall."""
