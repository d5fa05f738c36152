package config

import (
	"encoding/json"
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

// Request is what one ADD asks for beyond the network.
type Request struct {
	// Mappings are the runtime's, and those written in the portmap entry.
	Mappings []portmap.Mapping
	// Addrs are fixed addresses, from IP=, args.cni.ips or the ips capability.
	Addrs []netip.Addr
}

// Request validates the parts of the input that differ between containers.
func (n *Network) Request(args Args) (Request, error) {
	r := newReader(n.Runtime, runtimeConfigPath)
	mappings := readMappings(r)
	if d := n.Find(TypePortmap); d != nil {
		mappings = mergeMappings(mappings, d.Portmap.Mappings)
	}
	addrs := requestedAddrs(r, n.Args, args)
	if r.fault() != nil {
		return Request{}, r.fault()
	}
	return Request{Mappings: mappings, Addrs: addrs}, nil
}

// requestedAddrs returns the fixed addresses from all three places in which a runtime can ask for
// them: CNI_ARGS, the runtimeConfig, and the args of the configuration.
func requestedAddrs(runtime Reader, configArgs json.RawMessage, envArgs Args) []netip.Addr {
	var fromEnv []netip.Addr
	if text := envArgs.Get("IP"); text != "" {
		fromEnv = parseAddrs(runtime.other("CNI_ARGS ", nil), "IP", strings.Split(text, ","))
	}
	fromRuntime := readIPs(runtime)
	fromArgs := readIPs(cniArgs(runtime, configArgs))
	return distinct(fromEnv, fromRuntime, fromArgs)
}

const runtimeConfigPath = "runtimeConfig."

// runtimeConfig returns a reader of what the runtime has sent, which shares r's fault.
func (n *Network) runtimeConfig(r Reader) Reader { return r.other(runtimeConfigPath, n.Runtime) }

// cniArgs returns a reader of args.cni, which shares r's fault. The rest of args is free-form, and
// means nothing to us.
func cniArgs(r Reader, args json.RawMessage) Reader {
	o, _ := ParseObject(args) // args need not be an object
	return r.other("args.", o).readChild("cni")
}

// ownRuntimeConfig returns a reader of the runtimeConfig that is written in the delegate's entry,
// without what the runtime replaces. Anything but an object there is the plugin's to judge.
func (d Delegate) ownRuntimeConfig(entry Reader, n *Network) Reader {
	own := entry.Nested("runtimeConfig")
	for capability, declared := range d.Capabilities {
		if declared && n.Runtime.Has(capability) {
			own.Delete(capability)
		}
	}
	return entry.Child("runtimeConfig", own)
}

// ownArgs returns a reader of the args.cni that is written in a delegate's entry.
func ownArgs(entry Reader) Reader {
	return entry.Child("args.cni", entry.Nested("args").Nested("cni"))
}
