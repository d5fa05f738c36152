package inspect

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/model"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/firewall"
)

func (c Commands) explainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain FROM TO PORT",
		Short: "Say whether a connection is allowed, and by which rule",
		Long: `Say whether the policy in force and the network's own settings allow a connection, and by
which rule. FROM and TO are each NAMESPACE/JOB, NAMESPACE/JOB/GROUP, an address, an
allocation's ID, or host. TO may also be a domain name, or a service's whole name or its
address, which is followed to its instances. A mapped port of the host is followed to its
container, and a container is tried both directly and through the ports that are mapped to it.
PORT is like 5432/tcp, 53 or icmp.`,
		Example: "  " + c.Name + " policy explain prod/api prod/db 5432/tcp\n" +
			"  " + c.Name + " policy explain prod/api api.example.com 443/tcp\n" +
			"  " + c.Name + " policy explain 192.0.2.7 host 8080",
		Args: cobra.ExactArgs(3),
	}
	flags := AddViewFlags(cmd)
	cmd.RunE = c.Run(func(ctx context.Context, args []string) error {
		return c.explain(ctx, *flags, args[0], args[1], args[2])
	})
	return cmd
}

func (c Commands) explain(ctx context.Context, flags ViewFlags, from, to, port string) error {
	flags.Ends = []string{from, to}
	v, err := c.Source.View(ctx, flags)
	if err != nil {
		return err
	}
	answers, err := v.explain(from, to, port)
	if err != nil {
		return err
	}
	return c.printAnswers(v, answers)
}

func (c Commands) printAnswers(v View, answers []answer) error {
	if c.JSON {
		return command.PrintJSON(c.Program, struct {
			File      string    `json:"file"`
			Mode      string    `json:"mode"`
			Answers   []answer  `json:"answers"`
			Warnings  []Warning `json:"warnings"`
			Unchecked string    `json:"unchecked,omitempty"`
			Unseen    string    `json:"unseen,omitempty"`
		}{v.File, v.Mode(), answers, WarningsIn(v.Evaluator), v.Unchecked, v.Unseen()})
	}
	c.Warn(WarningsIn(v.Evaluator))
	if v.Unchecked != "" {
		c.Notef("warning: cannot tell whether these jobs run outside the policy: %s", v.Unchecked)
	}
	if unseen := v.Unseen(); unseen != "" {
		c.Notef("warning: %s. Under a policy it refuses those containers, at their mapped ports too, whatever is said below.", unseen)
	}
	var lines []string
	for _, a := range answers {
		connection := model.Printable(fmt.Sprintf(": %s to %s, %s", a.From, a.To, a.Port))
		if a.Outside != "" {
			lines = append(lines, c.Paint(command.Red, "outside the policy")+connection, model.Printable("  "+a.Outside))
			continue
		}
		verdict := c.Paint(command.Green, "allowed")
		if !a.Allowed {
			verdict = c.Paint(command.Red, "denied")
		}
		lines = append(lines,
			verdict+connection,
			model.Printable("  egress:  "+a.Egress),
			model.Printable("  ingress: "+a.Ingress))
		if a.Audit != "" {
			lines = append(lines, model.Printable("  audit:   passes, and is counted: "+a.Audit))
		}
		if a.Service != "" {
			lines = append(lines, model.Printable("  service: any port of "+a.Service+" leads there"))
		}
		if a.Lookup != "" {
			lines = append(lines, model.Printable("  lookup:  "+a.Lookup))
		}
		if a.Path != "" {
			lines = append(lines, model.Printable("  path:    "+a.Path))
		}
	}
	if v.Audit {
		lines = append(lines, "The policy is in audit mode, so what it denies is counted, and passes.")
	}
	return c.Println(lines...)
}

// answer is the verdict on one connection.
type answer struct {
	From string `json:"from"`
	To   string `json:"to"`
	Port string `json:"port"`
	// Allowed means that both ends agree under the policy, and that a path is open.
	Allowed bool `json:"allowed"`
	// Egress and Ingress say why each end agrees, or does not.
	Egress  string `json:"egress"`
	Ingress string `json:"ingress"`
	// Audit says why the rules whose own mode is "audit" would deny what the others allow, if they would.
	Audit string `json:"audit,omitempty"`
	// Service names the one that has led to the server, if it was asked for.
	Service string `json:"service,omitempty"`
	// Lookup says what the resolver has to do with it, if anything.
	Lookup string `json:"lookup,omitempty"`
	// Path says by which way the network's own rules let the client in, or which of them
	// drop it. It is empty if the connection does not pass those rules.
	Path string `json:"path"`
	// Outside says how an end runs outside the policy, if one does. The policy then cannot be relied on
	// to stop the connection, so Allowed is true, and the three texts above are empty.
	Outside string `json:"outside,omitempty"`
}

// explain judges a connection. A name may stand for several task groups, and a port for
// two protocols, so there can be several answers.
func (v View) explain(from, to, port string) ([]answer, error) {
	clients, err := v.resolve(from)
	if err != nil {
		return nil, err
	}
	servers, err := v.resolveServer(to)
	if err != nil {
		return nil, err
	}
	ports, err := parsePort(port)
	if err != nil {
		return nil, err
	}
	targetsOf := v.targets
	if v.NamesService(to) {
		targetsOf = v.instanceTargets
		if protocol := ports[0].Protocol(); protocol != spec.TCP && protocol != spec.UDP {
			return nil, command.Usagef("a service's address takes only TCP and UDP")
		}
	}
	rules := v.firewall()
	var answers []answer
	for _, client := range clients {
		for _, server := range servers {
			for _, port := range ports {
				for _, t := range targetsOf(rules, client, server, port) {
					answers = append(answers, v.answerFor(rules, client, t))
				}
			}
		}
	}
	return withoutLikeInstances(answers), nil
}

// parsePort reads one port, which stands for both TCP and UDP if it names no protocol.
func parsePort(text string) ([]spec.Port, error) {
	if text == spec.ICMP.String() {
		return []spec.Port{spec.PortOf(spec.ICMP, 0)}, nil
	}
	ranges, err := spec.ParsePorts(text)
	if err != nil || ranges[0].First != ranges[0].Last {
		return nil, command.Usagef("%.60q is not one port; write it like 5432/tcp, 53 or icmp", text)
	}
	var ports []spec.Port
	for _, r := range ranges {
		ports = append(ports, r.First)
	}
	return ports, nil
}

// answerFor asks both the policy and the network's own rules about one connection.
func (v View) answerFor(rules *firewall.Evaluator, client end, t target) answer {
	if outside := cmp.Or(client.outside, t.server.outside); outside != "" {
		return answer{From: client.String(), To: t.server.String(), Port: t.port.String(), Allowed: true, Outside: outside}
	}
	verdict, lookup := v.judge(client, t)
	path, open := v.findPath(rules, client, t.ways)
	return answer{
		From:    client.String(),
		To:      t.server.String(),
		Port:    t.port.String(),
		Allowed: verdict.Allowed() && open,
		Egress:  verdict[0].Explain(v.Text),
		Ingress: verdict[1].Explain(v.Text),
		Audit:   v.auditedDenial(client, t, verdict),
		Service: t.server.service,
		Lookup:  lookup,
		Path:    path,
	}
}

// judge asks the policy, by as much as is known of each end.
func (v View) judge(client end, t target) (verdict spec.Verdict, lookup string) {
	attempt := spec.Attempt{Client: client.Party, Server: t.server.Party, From: client.addr, To: t.server.addr, Port: t.port}
	if len(t.ways) == 1 && t.ways[0].Mapped() {
		attempt.Through = t.ways[0].Asked.Addr()
	}
	isMachine := t.server.Kind == spec.Outside || t.server.Kind == spec.Host
	switch {
	case t.server.domain != "":
		return v.judgeByName(attempt, t.server.domain)
	case client.Kind == spec.Container && isMachine && attempt.To.IsValid():
		return v.judgeAddress(attempt, client.addrs)
	}
	verdict = v.JudgeNew(attempt)
	if v.NodesUnknown() && client.Kind == spec.Container && t.server.Kind == spec.Container {
		v.refuseElsewhere(&verdict, client, t.server)
	}
	return verdict, ""
}

// refuseElsewhere is for a node that has lost its peers. A job that it does not run is out of its own jobs' reach.
func (v View) refuseElsewhere(verdict *spec.Verdict, client, server end) {
	runsHere := func(e end) bool {
		return slices.ContainsFunc(e.addrs, func(addr netip.Addr) bool { return v.Member(addr) != nil })
	}
	switch {
	case runsHere(client) && !runsHere(server):
		verdict[0] = spec.Consent{Direction: spec.Egress, Reason: spec.MayRunElsewhere}
	case runsHere(server) && !runsHere(client):
		verdict[1] = spec.Consent{Direction: spec.Ingress, Reason: spec.MayRunElsewhere}
	}
}

// auditedDenial returns answer.Audit.
func (v View) auditedDenial(client end, t target, enforced spec.Verdict) string {
	if len(v.Audited) == 0 || !enforced.Allowed() {
		return ""
	}
	v.Evaluator = v.UnderTrial()
	client.Party = v.Party(client.Endpoint)
	t.server.Party = v.Party(t.server.Endpoint)
	verdict, _ := v.judge(client, t)
	return verdict.Denial(v.Text)
}
