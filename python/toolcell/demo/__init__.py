"""`toolcell demo`: a tour of the service on bundled tools, with no set-up."""
