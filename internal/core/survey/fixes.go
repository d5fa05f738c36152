package survey

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// OutsideContainer starts a fix that has no effect inside the container that doctor runs in.
const OutsideContainer = "on the machine that runs this container: "

// SetSysctls returns a command that makes each "name=value" hold now and after a reboot.
// It appends to one file, in which the last line for a name wins.
func SetSysctls(settings ...string) string {
	const file = "/etc/sysctl.d/99-" + config.PluginName + ".conf"
	return fmt.Sprintf(`sysctl -w %s && mkdir -p /etc/sysctl.d && printf '%%s\n' %[1]s >>%s`, strings.Join(settings, " "), file)
}

// IPTablesCommand returns the command that adds or deletes a rule. verb is "-A", "-I" or "-D".
func IPTablesCommand(program, verb string, chain iptables.Chain, spec string) string {
	words := []string{program}
	if chain.Table != "filter" {
		words = append(words, "-t", chain.Table)
	}
	for _, word := range slices.Concat([]string{verb, chain.Name}, iptables.Split(spec)) {
		words = append(words, conflist.Quote(word))
	}
	return strings.Join(words, " ")
}

// Command returns a command line of this program. It names the program by its path if a shell
// would not find it, since only the distributions' packages put it on PATH.
func Command(args string) string {
	program := config.PluginName
	if _, err := exec.LookPath(program); err != nil {
		self, _ := os.Executable()
		program = conflist.Quote(cmp.Or(self, program))
	}
	return program + " " + args
}

// CommandOnFiles is Command for one that must read the conflists that we have read.
func (x *Survey) CommandOnFiles(name string) string {
	return commandWith(name, slices.Concat(x.ConflistArgs(), x.NomadArgs(), x.DockerArgs()))
}

// CommandOnNomad is Command for one that needs Nomad's settings or its Docker, and no conflist.
func (x *Survey) CommandOnNomad(name string) string {
	return commandWith(name, slices.Concat(x.NomadArgs(), x.DockerArgs()))
}

func commandWith(name string, args []string) string {
	words := []string{name}
	for _, arg := range args {
		words = append(words, conflist.Quote(arg))
	}
	return Command(strings.Join(words, " "))
}
