package census

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/local"
)

// defaultAddress is where a Nomad client listens unless it is told otherwise.
const defaultAddress = "http://127.0.0.1:4646"

// waysToNomad returns those that the operator has set up, in the order in which to try them. Either
// of flags and environment may be nil.
func waysToNomad(h *reconcile.Host, flags, environment *nomad.Config) (ways []nomad.Config) {
	if flags != nil {
		ways = append(ways, *flags)
	}
	conflists, _ := h.Where.Conflists() // Those that can be read will do.
	for _, source := range reconcile.Implementing[local.Source](h.Features) {
		ways = append(ways, source.NomadConfigs(conflists, h.Where)...)
	}
	if environment != nil {
		ways = append(ways, *environment)
	}
	if len(ways) == 0 {
		//nolint:gosec // These are the names of flags, and no secrets.
		names := nomad.Names{Address: "--nomad-address", TokenFile: "--nomad-token-file", Namespace: "the port", Rights: true}
		ways = append(ways, nomad.Config{Address: defaultAddress, Names: names})
	}
	return slices.Compact(ways)
}

// connect returns a client that repeats no request, so that the next way gets its turn.
func connect(way nomad.Config) (*nomad.Client, error) {
	way.Once = true
	if err := way.CheckAddress(); err != nil {
		return nil, err
	}
	return nomad.New(way)
}

// fromEnvironment returns the way that the `nomad` command would take, or nil if no variable describes one.
func fromEnvironment(getenv func(string) string) *nomad.Config {
	names := nomad.Names{
		Address: "NOMAD_ADDR", TokenFile: "NOMAD_TOKEN", Namespace: "the port", TLS: "the TLS variables", Rights: true,
		CAFile: "NOMAD_CACERT", CertFile: "NOMAD_CLIENT_CERT", KeyFile: "NOMAD_CLIENT_KEY", ServerName: "NOMAD_TLS_SERVER_NAME",
	}
	address := getenv(names.Address)
	token := getenv(names.TokenFile)
	if address == "" && token == "" {
		return nil
	}
	tls := nomad.TLS{
		CAFile: getenv(names.CAFile), CertFile: getenv(names.CertFile), KeyFile: getenv(names.KeyFile),
		ServerName: getenv(names.ServerName),
	}
	return &nomad.Config{Address: cmp.Or(address, defaultAddress), Token: token, TLS: tls, Names: names}
}

// flagsFile tells the commands of the flags that the agent was last started with. It names the token's
// file, and holds no secret.
const flagsFile = "/run/" + duty.AgentName + ".nomad"

// sharedFlags is the content of flagsFile.
type sharedFlags struct {
	Config nomad.Config `json:"config"`
	Names  nomad.Names  `json:"names"`
}

// shareFlags replaces flagsFile, or removes it if flags is nil.
func shareFlags(flags *nomad.Config) error {
	if flags == nil {
		return os.RemoveAll(flagsFile)
	}
	shared := sharedFlags{Config: *flags, Names: flags.Names}
	tls := &shared.Config.TLS
	for _, path := range []*string{&shared.Config.TokenFile, &tls.CAFile, &tls.CertFile, &tls.KeyFile} {
		if *path == "" {
			continue
		}
		absolute, err := filepath.Abs(*path)
		if err != nil {
			return err
		}
		*path = absolute
	}
	data, err := json.Marshal(shared)
	if err != nil {
		return err
	}
	return files.Replace(flagsFile, data, 0o600)
}

// agentsFlags returns nil if flagsFile is missing or damaged.
func agentsFlags() *nomad.Config {
	data, _ := files.ReadRaw(flagsFile)
	var shared sharedFlags
	if json.Unmarshal(data, &shared) != nil {
		return nil
	}
	shared.Config.Names = shared.Names
	return &shared.Config
}
