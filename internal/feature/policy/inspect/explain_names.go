package inspect

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/spec"
)

// resolveServer is resolve for the server of a connection, which may also be a service, or any name in DNS.
func (v View) resolveServer(name string) ([]end, error) {
	if v.NamesService(name) {
		return v.resolveService(name)
	}
	ends, err := v.resolve(name)
	if err == nil || !namesDomain(name) {
		return ends, err
	}
	domain, err := spec.ParseDomain(name)
	if err != nil {
		return nil, command.Usagef("%.60q %v", name, err)
	}
	return []end{{domain: string(domain)}}, nil
}

// namesDomain reports whether a name can be one in DNS. A container's ID may have a dot too.
func namesDomain(name string) bool {
	return namesWorkload(name) && !namesJob(name) && strings.Contains(name, ".")
}

// judgeByName is the verdict on a connection to a machine outside that is known only by its name, and
// what the resolver does with that name.
func (v View) judgeByName(a spec.Attempt, name string) (verdict spec.Verdict, lookup string) {
	if !v.UsesResolver() {
		const unknown = "no container asks the agent for names, so only an address can be judged in full"
		return v.JudgeNew(a), unknown
	}
	a.Server = spec.Named(name)
	verdict = v.JudgeNew(a)
	switch {
	case !a.Client.MayLookUp(name):
		verdict[0] = a.Client.LookupRefusal()
		return verdict, "the resolver says that there is no such name"
	case !verdict.Allowed():
		return verdict, `the resolver answers; give one of the addresses to see whether a "cidr" has it`
	}
	return verdict, ""
}

// judgeAddress is the verdict on a new connection to a machine's address. A job's containers differ in what
// they have looked up, so it is allowed if any of those on this node may open it.
func (v View) judgeAddress(a spec.Attempt, clientAddrs []netip.Addr) (verdict spec.Verdict, lookup string) {
	verdict = v.JudgeNew(a)
	var names []string
	for _, addr := range clientAddrs {
		if v.Member(addr) == nil {
			continue
		}
		if !verdict.Allowed() {
			verdict = v.JudgeNew(v.AttemptBetween(addr, a.To, a.Port))
		}
		names = append(names, v.NamesOf(addr, a.To)...)
	}
	slices.Sort(names)
	given := strings.Join(slices.Compact(names), ", ")

	switch {
	case len(a.Client.Domains()) == 0 || !v.UsesResolver():
		return verdict, ""
	case given != "" && !v.OpensByName(a.To):
		return verdict, fmt.Sprintf("%s resolves to it, but no name opens a container, a node or a link-local address", given)
	case given != "":
		return verdict, "the client has been given this address for " + given
	case !verdict.Allowed() && v.OpensByName(a.To):
		return verdict, "the client has not been given this address for any name"
	}
	return verdict, ""
}
