"""`--auto`: judge the candidates on sources that are left out, and train the best on all."""
