package model

// AdminChain is what we know of the rules that the operator keeps in an admin chain.
// They are as iptables-save prints them after the chain's name.
type AdminChain struct {
	Family Family `json:"family"`
	Name   string `json:"name"`
	// Rules were there when the chain was last read.
	Rules []string `json:"rules,omitempty"`
	// Lost were taken by a flush, and are neither back nor acknowledged.
	Lost []string `json:"lost,omitempty"`
	// Order holds the rules as they stood before that flush, for as long as any is lost.
	Order []string `json:"order,omitempty"`
}
