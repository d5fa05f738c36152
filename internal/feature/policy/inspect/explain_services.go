package inspect

import (
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// NamesService reports whether a name or an address is one that a service may have.
func (v View) NamesService(name string) bool {
	if addr, err := netip.ParseAddr(name); err == nil {
		return slices.ContainsFunc(v.ServiceRanges, func(r netip.Prefix) bool { return r.Contains(addr.Unmap()) })
	}
	return v.ServiceDomain != "" && namesDomain(name) && strings.HasSuffix(asInDNS(name), "."+v.ServiceDomain)
}

func asInDNS(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

// resolveService returns an end for each instance to which a service's name or address leads.
func (v View) resolveService(name string) (ends []end, err error) {
	addr, _ := netip.ParseAddr(name)
	addr = addr.Unmap()
	at := slices.IndexFunc(v.Services, func(s model.Service) bool { return s.Name == asInDNS(name) || slices.Contains(s.Addrs, addr) })
	if at < 0 {
		return nil, command.Usagef("%.100q is no service that is known here; `services` lists them, or name the job as NAMESPACE/JOB", name)
	}
	service := v.Services[at]
	for _, instance := range service.Instances {
		if addr.IsValid() && addr.Is4() != instance.Addr().Is4() {
			continue
		}
		e := v.endAt(instance.Addr())
		e.service, e.port = service.Name, instance.Port()
		ends = append(ends, e)
	}
	if len(ends) == 0 {
		return nil, command.Usagef("%s has no instance to connect to, so it refuses every client; name the job as NAMESPACE/JOB", service.Name)
	}
	return ends, nil
}

// instanceTargets is targets for an instance of a service. Every port of the service's address leads to the
// one that is registered, and by no other way.
func (v View) instanceTargets(rules *firewall.Evaluator, client, instance end, asked spec.Port) []target {
	targets := v.targets(rules, client, instance, spec.PortOf(asked.Protocol(), instance.port))
	for i := range targets {
		targets[i].server.service = instance.service
		if instance.Kind == spec.Container {
			targets[i].ways = slices.DeleteFunc(targets[i].ways, firewall.Way.Mapped)
		}
	}
	return targets
}

// withoutLikeInstances keeps one of the answers for a service's instances that differ only in their path.
func withoutLikeInstances(answers []answer) (kept []answer) {
	seen := map[answer]bool{}
	for _, a := range answers {
		like := a
		like.Path = ""
		if a.Service == "" || !seen[like] {
			kept = append(kept, a)
		}
		seen[like] = true
	}
	return kept
}
