package config

import (
	"cmp"
	"encoding/json"
)

// FirewalldZone returns the zone in which a firewall entry puts its containers where
// firewalld runs, as the stock plugin reads it. It is empty if the entry wants none.
func FirewalldZone(entry Object) string {
	text := func(key string) (value string) {
		raw, _ := entry.Lookup(key)
		_ = json.Unmarshal(raw, &value) // a missing key has none
		return value
	}
	if text("backend") == "iptables" {
		return ""
	}
	return cmp.Or(text("firewalldZone"), "trusted")
}
