package toolcommand

import (
	"cmp"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// Program is one run of nomad-bridge's command line.
type Program struct {
	command.Program
	Features []Commander

	// given has Nomad's flags, and patience --wait.
	given    api.Config
	givenTLS api.TLSConfig
	flags    *pflag.FlagSet
	patience time.Duration

	// client and roll are nil until they are first needed.
	client *nomad.Client
	roll   *inquiry.Roll
	// unanswered has the nodes that have failed to answer any question so far.
	unanswered []inquiry.Unanswered
}

const skipVerifyFlag = "tls-skip-verify"

// AddFlags adds those that every command has.
func (p *Program) AddFlags(flags *pflag.FlagSet) {
	p.flags = flags
	flags.BoolVar(&p.JSON, "json", false, "print JSON")
	flags.DurationVar(&p.Timeout, "timeout", 2*time.Minute, "give up after this long")
	flags.DurationVar(&p.patience, "wait", 5*time.Second, "wait this long for the missing nodes, after the last that has answered")

	flags.StringVar(&p.given.Address, "address", "", "the `URL` of Nomad's API (NOMAD_ADDR)")
	flags.StringVar(&p.given.Region, "region", "", "the `REGION` to ask (NOMAD_REGION)")
	flags.StringVar(&p.given.Namespace, "namespace", "", "the `NAMESPACE` that holds the agents' variables (NOMAD_NAMESPACE)")
	flags.StringVar(&p.given.SecretID, "token", "", "the `SECRET` of an ACL token (NOMAD_TOKEN)")
	flags.StringVar(&p.givenTLS.CACert, "ca-cert", "", "the PEM `FILE` of the authority that signed Nomad's certificate (NOMAD_CACERT)")
	flags.StringVar(&p.givenTLS.CAPath, "ca-path", "", "a `DIRECTORY` of such files (NOMAD_CAPATH)")
	flags.StringVar(&p.givenTLS.ClientCert, "client-cert", "", "the PEM `FILE` of a client certificate (NOMAD_CLIENT_CERT)")
	flags.StringVar(&p.givenTLS.ClientKey, "client-key", "", "the PEM `FILE` of its key (NOMAD_CLIENT_KEY)")
	flags.StringVar(&p.givenTLS.TLSServerName, "tls-server-name", "", "the `NAME` in Nomad's certificate (NOMAD_TLS_SERVER_NAME)")
	flags.BoolVar(&p.givenTLS.Insecure, skipVerifyFlag, false, "do not verify Nomad's certificate (NOMAD_SKIP_VERIFY)")
}

// Client returns the way to Nomad that the flags and the environment describe.
func (p *Program) Client() (*nomad.Client, error) {
	if p.client != nil {
		return p.client, nil
	}
	config := api.DefaultConfig()
	config.Address = cmp.Or(p.given.Address, config.Address)
	config.Region = cmp.Or(p.given.Region, config.Region)
	config.Namespace = cmp.Or(p.given.Namespace, config.Namespace)
	config.SecretID = strings.TrimSpace(cmp.Or(p.given.SecretID, config.SecretID)) // A stored secret often ends with a newline.
	tls := config.TLSConfig
	tls.CACert = cmp.Or(p.givenTLS.CACert, tls.CACert)
	tls.CAPath = cmp.Or(p.givenTLS.CAPath, tls.CAPath)
	tls.ClientCert = cmp.Or(p.givenTLS.ClientCert, tls.ClientCert)
	tls.ClientKey = cmp.Or(p.givenTLS.ClientKey, tls.ClientKey)
	tls.TLSServerName = cmp.Or(p.givenTLS.TLSServerName, tls.TLSServerName)
	if p.flags.Changed(skipVerifyFlag) {
		tls.Insecure = p.givenTLS.Insecure
	}

	client, err := nomad.ForOperator(config, nomad.Names{
		Address: "NOMAD_ADDR", TokenFile: "NOMAD_TOKEN", Namespace: "NOMAD_NAMESPACE", TLS: "the TLS settings", Rights: true,
		CAFile: "NOMAD_CACERT", CertFile: "NOMAD_CLIENT_CERT", KeyFile: "NOMAD_CLIENT_KEY", ServerName: "NOMAD_TLS_SERVER_NAME",
	})
	if err != nil {
		return nil, command.Usage(err)
	}
	p.client = client
	return client, nil
}

// Execute is command.Program's. It also names the nodes that have not answered, and takes that for a problem.
func (p *Program) Execute(root *cobra.Command, args []string) command.Status {
	p.AmendJSON = p.addUnanswered
	status := p.Program.Execute(root, withTwoDashes(root, args))
	if len(p.unanswered) == 0 {
		return status
	}
	p.NameUnanswered()
	return max(status, command.StatusProblem)
}

// withTwoDashes accepts long flags as the `nomad` command spells them, like -address.
func withTwoDashes(root *cobra.Command, args []string) (spelled []string) {
	for i, arg := range args {
		if arg == "--" {
			return append(spelled, args[i:]...)
		}
		rest, hasDash := strings.CutPrefix(arg, "-")
		name, _, _ := strings.Cut(rest, "=")
		if hasDash && hasFlag(root, name) {
			arg = "-" + arg
		}
		spelled = append(spelled, arg)
	}
	return spelled
}

// hasFlag reports whether a command or any below it has a long flag.
func hasFlag(cmd *cobra.Command, name string) bool {
	if name == "help" || cmd.Flag(name) != nil {
		return true
	}
	for _, sub := range cmd.Commands() {
		if hasFlag(sub, name) {
			return true
		}
	}
	return false
}
