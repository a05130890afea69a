"""Groups that span nodes. A token crosses to a node once, and fans out there through the windows.

With P ranks on a node, rank n × P + p has local rank p. The ranks of one local rank form a rail,
and only they use the network together. What a rank gets from its peer on node n it relays, by an
ordinary call of its own node's group: that is relay n. Since a relay delivers in order of local
rank, the relays side by side are in order of rank, just as on one node.
"""
