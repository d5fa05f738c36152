package config

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
)

var (
	// coreKeys are the keys of our entry that no Extension reads.
	coreKeys = []string{
		"delegates", "bridge", "subnets", "routed", "advertise", "backend", "portConflict", "ingress", "allowFrom",
		"masquerade", "noMasquerade", "mtuFrom", "hostAccess", "builtin",
		"lockTimeout", "timeout", "logFile", "logLevel", "capabilities",
	}
	// runtimeKeys are those that the CNI specification defines for every entry.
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

// checkSpelling finds the first unknown key that looks like one of ours. Any other may come from a
// runtime, and earns only a warning.
func (schema Schema) checkSpelling(o Object) (warnings []string, typo error) {
	r := newReader(o, "")
	ownKeys := schema.OwnKeys()
	spellings := map[string]string{} // the keys so far, by their lower case
	for _, key := range o.sortedKeys() {
		lower := strings.ToLower(key)
		switch {
		case among(ownKeys, key):
			if earlier := spellings[lower]; earlier != "" {
				r.Failf(key, "also given as %q", earlier).Fixf("keep one")
			}
		case addedByRuntime(key, o[key]):
			// It is none of the operator's doing.
		case among(listKeys, key):
			const format = `the key %q is ignored here; it belongs at the top of the conflist, beside "plugins"`
			warnings = append(warnings, fmt.Sprintf(format, key))
		case among(delegateKeys, key):
			r.Failf(key, "belongs to a delegate").Fixf(`move it into an entry under "delegates"`)
		case schema.Suggest(key) != "":
			r.Failf(key, "unknown key").Fixf("did you mean %q?", schema.Suggest(key))
		default:
			warnings = append(warnings, fmt.Sprintf("the key %.60q is not one of ours and is ignored", key))
		}
		spellings[lower] = key
	}
	return warnings, r.fault()
}

// addedByRuntime reports whether a runtime may have put the key in our entry. Besides those of the
// specification, these are keys with a domain, such as "cni.dev/attachments", and the blank ipam
// object that comes from encoding a configuration anew.
func addedByRuntime(key string, value json.RawMessage) bool {
	if among(runtimeKeys, key) || strings.Contains(key, "/") {
		return true
	}
	return strings.ToLower(key) == "ipam" && isBlank(value)
}

// isBlank reports whether an ipam object names no plugin and says nothing else.
func isBlank(ipam json.RawMessage) bool {
	var keys map[string]string
	if err := json.Unmarshal(ipam, &keys); err != nil {
		return false
	}
	return len(keys) == 0 || maps.Equal(keys, map[string]string{"type": ""})
}

// OwnKeys returns the keys of our entry, without those that the specification defines.
func (schema Schema) OwnKeys() []string { return slices.Concat(coreKeys, schema.ExtensionKeys()) }

// OthersKey reports whether a key is the runtime's or a delegate's to set.
func OthersKey(key string) bool {
	return among(runtimeKeys, key) || among(listKeys, key) || among(delegateKeys, key)
}

// among reports whether keys has key, in any letter case.
func among(keys []string, key string) bool {
	return slices.ContainsFunc(keys, func(k string) bool { return strings.EqualFold(k, key) })
}

// Suggest returns the key of ours that key is probably meant to be, or "".
func (schema Schema) Suggest(key string) string {
	if len(key) > longestTypo {
		return ""
	}
	return cmp.Or(Nearest(key, schema.OwnKeys()), synonyms[plainSpelling(key)])
}
