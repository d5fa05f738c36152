package config

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
)

var (
	coreKeys = []string{
		"delegates", "bridge", "subnets", "advertise", "backend", "portConflict", "ingress", "allowFrom",
		"masquerade", "noMasquerade", "mtuFrom", "hostAccess", "builtin", "lockTimeout", "timeout", "logFile", "logLevel", "capabilities",
	}
	runtimeKeys = []string{
		"cniVersion", "cniVersions", "name", "type", "runtimeConfig", "args", "prevResult", "dns",
	}
	// listKeys mean something only at the top of a conflist.
	listKeys = []string{"disableCheck", "disableGC", "loadOnlyInlinedPlugins"}
	// delegateKeys would have no effect on our entry, however they are meant.
	delegateKeys = []string{
		"ipam", "ipMasq", "isGateway", "isDefaultGateway", "hairpinMode", "forceAddress", "mtu", "master",
		"mode", "snat", "masqAll", "ifName", "ranges", "routes", "dataDir",
	}
	// synonyms are wrong names that no spelling check would catch.
	synonyms = map[string]string{"plugins": "delegates", "cidr": "subnets", "bridgename": "bridge"}
)

// checkKeys refuses a key that looks like one of ours. Any other may come from a
// runtime, and earns only a warning.
func (schema Schema) checkKeys(r Reader) (warnings []string) {
	ownKeys := schema.OwnKeys()
	seen := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(r.Object)) {
		lower := strings.ToLower(key)
		switch twin := seen[lower]; {
		case among(ownKeys, key) && twin != "":
			r.Failf(key, "also given as %q", twin).Fixf("keep one")
		case among(ownKeys, key), among(runtimeKeys, key), strings.Contains(key, "/"):
		case lower == "ipam" && isBlank(r.Object[key]): // runtimes that re-encode a configuration add this
		case among(listKeys, key):
			warnings = append(warnings, fmt.Sprintf(`the key %q is ignored here; it belongs at the top of the conflist, beside "plugins"`, key))
		case among(delegateKeys, key):
			r.Failf(key, "belongs to a delegate").Fixf(`move it into an entry under "delegates"`)
		case schema.Suggest(key) != "":
			r.Failf(key, "unknown key").Fixf("did you mean %q?", schema.Suggest(key))
		default:
			warnings = append(warnings, fmt.Sprintf("the key %.60q is not one of ours and is ignored", key))
		}
		seen[lower] = key
	}
	return warnings
}

// isBlank reports whether an ipam object names no plugin and says nothing else.
func isBlank(ipam []byte) bool {
	var keys map[string]string
	return json.Unmarshal(ipam, &keys) == nil && (len(keys) == 0 || maps.Equal(keys, map[string]string{"type": ""}))
}

// OwnKeys returns the keys of our entry, less those that the specification defines.
func (schema Schema) OwnKeys() []string { return slices.Concat(coreKeys, schema.ExtensionKeys()) }

// OthersKey reports whether a key is the runtime's or a delegate's to set.
func OthersKey(key string) bool {
	return among(runtimeKeys, key) || among(listKeys, key) || among(delegateKeys, key)
}

func among(keys []string, key string) bool {
	return slices.ContainsFunc(keys, func(k string) bool { return strings.EqualFold(k, key) })
}

// Suggest returns the key of ours that key is probably meant to be, or "".
func (schema Schema) Suggest(key string) string {
	const longest = 32
	if len(key) > longest {
		return ""
	}
	key = strings.ToLower(strings.NewReplacer("_", "", "-", "", " ", "").Replace(key))
	best, least := synonyms[key], 3
	for _, own := range schema.OwnKeys() {
		if d := distance(key, strings.ToLower(own)); d < least {
			best, least = own, d
		}
	}
	return best
}

// distance counts the single-letter edits between a and b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
