"""The way from a call to the device, and the cache that shortens it.

path                             the general path, for a call that the cache has missed
bound                            what comes of it: a variant bound to one call's shapes and strides
cache, guards                    how a later call finds that again
precedent                        how a call with new shapes gets there sooner
recording                        a call inside `phobos.Graph`
differentiated, bound_passes     a call that autograd records, and its passes
operators, dynamo, registry      a call that PyTorch traces
"""
