// Package lookups keeps the addresses that the agent's resolver has given to each container under a policy.
//
// The agent appends to one file for each container, through a [Log], and takes no lock of the host's for it.
// Any process may read them, through a [Dir]: to fill the tables again after a flush or an edit of the policy,
// and to judge open connections. For that, the files also keep expired answers, and names that no rule lists yet.
//
// A file has one line for each answer, of which the last counts:
//
//	5400 192.0.2.7 api.example.com    until 5,400 s after boot, the name stands for that address
//	5400 - other.example.com          the policy has refused to look this name up, an hour before that
package lookups
