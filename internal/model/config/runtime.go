package config

import (
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/pkg/portmap"
)

// The capabilities that we know more of than their name.
const (
	CapPortMappings = "portMappings"
	CapIPs          = "ips"
	capIPRanges     = "ipRanges"
)

// Declares reports whether the entry asks for a capability.
func (d Delegate) Declares(capability string) bool { return declares(d.Capabilities, capability) }

func declares(capabilities map[string]bool, capability string) bool {
	for name, declared := range capabilities {
		if declared && strings.EqualFold(name, capability) {
			return true
		}
	}
	return false
}

// AnyDelegateDeclares reports whether a delegate gets the runtime's value of a capability by declaring it.
func (n *Network) AnyDelegateDeclares(capability string) bool {
	return slices.ContainsFunc(n.Delegates, func(d Delegate) bool { return d.Declares(capability) })
}

// readMappings returns the portMappings of a runtimeConfig.
func readMappings(r Reader) []portmap.Mapping {
	raw, ok := r.Lookup(CapPortMappings)
	if !ok {
		return nil
	}
	mappings, err := portmap.Parse(raw)
	if err != nil {
		field, problem, _ := strings.Cut(err.Error(), ": ")
		cause, fix, _ := strings.Cut(problem, "; ")
		r.Failf(field, "%s", cause).Fixf("%s", fix)
	}
	return mappings
}

// withWritten adds the written mappings whose host port the runtime has left free.
func withWritten(sent, written []portmap.Mapping) []portmap.Mapping {
	if len(written) == 0 {
		return sent
	}
	all := slices.Concat(sent, slices.DeleteFunc(slices.Clone(written), func(m portmap.Mapping) bool { return slices.ContainsFunc(sent, m.Conflicts) }))
	wildcards := slices.DeleteFunc(slices.Clone(all), portmap.Mapping.Specific)
	return append(slices.DeleteFunc(all, func(m portmap.Mapping) bool { return !m.Specific() }), wildcards...)
}

// readAddrs returns the addresses in the list "ips".
func readAddrs(r Reader) []netip.Addr { return parseAddrs(r, CapIPs, Read[[]string](r, CapIPs, nil)) }

func parseAddrs(r Reader, key string, texts []string) (addrs []netip.Addr) {
	if len(texts) > MaxPrefixes {
		r.Failf(key, "exceeds the limit of %d addresses", MaxPrefixes).Fixf("ask for fewer")
		return nil
	}
	for _, text := range texts {
		if prefix, ok := parseAddrOrPrefix(text); ok {
			addrs = append(addrs, prefix.Addr())
		} else {
			r.Failf(key, "%.60q is not an IP address", text).Fixf(`write it like "172.26.80.5"`)
		}
	}
	return addrs
}

// distinct returns the lists' addresses in order, each once.
func distinct(lists ...[]netip.Addr) (addrs []netip.Addr) {
	for _, addr := range slices.Concat(lists...) {
		if !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// Request is what one ADD asks for beyond the network.
type Request struct {
	// Mappings are the runtime's, and those written in the portmap entry.
	Mappings []portmap.Mapping
	// Addrs are fixed addresses, from IP=, args.cni.ips or the ips capability.
	Addrs []netip.Addr
}

// Request validates the parts of the input that differ between containers.
func (n *Network) Request(args Args) (req Request, err error) {
	runtime := Reader{n.Runtime, "runtimeConfig.", &err}
	req.Mappings = readMappings(runtime)
	if d := n.Find(TypePortmap); d != nil {
		req.Mappings = withWritten(req.Mappings, d.Portmap.Mappings)
	}
	if text := args.Get("IP"); text != "" {
		req.Addrs = parseAddrs(Reader{nil, "CNI_ARGS ", &err}, "IP", strings.Split(text, ","))
	}
	req.Addrs = distinct(req.Addrs, readAddrs(runtime), readAddrs(conventions(n.Args, &err)))
	if err != nil {
		return Request{}, err
	}
	return req, nil
}

// conventions reads args.cni, the only part of the free-form args that has a meaning.
func conventions(args []byte, err *error) Reader {
	o, _ := ParseObject(args)
	return Reader{Read[Object](Reader{o, "args.", err}, "cni", nil), "args.cni.", err}
}

// written returns a reader of the entry's own runtimeConfig, less what the runtime has
// replaced, and one of its own args.cni.
func (d Delegate) written(entry Reader, n *Network) (runtime, args Reader) {
	raw, _ := entry.Lookup("runtimeConfig")
	own, _ := ParseObject(raw) // anything but an object is the plugin's to judge
	for capability, declared := range d.Capabilities {
		if declared && n.Runtime.Has(capability) {
			own.Delete(capability)
		}
	}
	raw, _ = entry.Lookup("args")
	return entry.Child("runtimeConfig", own), entry.Child("args.cni", conventions(raw, new(error)).Object)
}
