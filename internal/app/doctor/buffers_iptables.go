package doctor

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// checkIPTablesFit tries the port mappings of the iptables backend. The nft variant sends them
// over netlink too, at several rules for each port.
func checkIPTablesFit(ctx context.Context, x *survey.Survey, family model.Family, limit nft.BufferCap) {
	current := x.Firewalls[family].Current
	lines := iptables.PortLines(x.Seen.Rules.PortSets, family)
	if current.Variant != iptables.NFT || len(lines) == 0 {
		return
	}
	program := current.Program + "-restore"
	var output []byte
	err := inScratchNamespace(func(int) (err error) {
		// A child starts in the network namespace of the thread that starts it.
		cmd := exec.CommandContext(ctx, program, "--noflush")
		cmd.Stdin = strings.NewReader(natScript(lines))
		cmd.WaitDelay = time.Second
		output, err = cmd.CombinedOutput()
		return err
	})
	if err == nil {
		return
	}
	if !iptables.SaysTooLarge(string(output)) {
		err = fmt.Errorf("%s: %w: %s", program, err, strings.TrimSpace(string(output)))
		x.Failed("try whether the iptables rules fit the netlink buffers", err)
		return
	}
	// Some releases of iptables keep the default size when they may not force a larger one.
	settings := append(slices.Clone(limit.Raise), fmt.Sprintf("net.core.wmem_default=%d", roomFor(x.Seen.Rules.PortSets)))
	x.Report(survey.Finding{
		Severity: survey.ErrorIf(x.Drifted(model.Missing)),
		Code:     survey.NetlinkCapped,
		Cause:    capped + "its iptables rules",
		Details:  []string{program + " cannot restore the port mappings after a firewall reload"},
		Fix:      survey.OutsideContainer + survey.SetSysctls(settings...),
	})
}

// roomFor returns a buffer size that fits the mappings of either family, and as many again.
func roomFor(sets []model.PortSet) int {
	const bytesPerRule, mebibyte = 512, 1 << 20
	rules := max(len(iptables.PortLines(sets, model.IPv4)), len(iptables.PortLines(sets, model.IPv6)))
	return (2*rules*bytesPerRule/mebibyte + 1) * mebibyte
}

// natScript puts lines into the nat table, after the shared chains that they refer to.
func natScript(lines []string) string {
	start := []string{"*nat", "-N " + portmap.DNATChain, "-N " + portmap.SetMarkChain}
	return strings.Join(slices.Concat(start, lines, []string{"COMMIT\n"}), "\n")
}
