package survey

import (
	"fmt"
	"strings"

	"nomad-bridge-cni/internal/model/config"
)

// OutsideContainer starts a fix that has no effect inside the container that doctor runs in.
const OutsideContainer = "on the machine that runs this container: "

// SetSysctls returns a command that makes each "name=value" hold now and after a reboot.
// It appends to one file, in which the last line for a name wins.
func SetSysctls(settings ...string) string {
	const file = "/etc/sysctl.d/99-" + config.PluginName + ".conf"
	return fmt.Sprintf(`sysctl -w %s && mkdir -p /etc/sysctl.d && printf '%%s\n' %[1]s >>%s`, strings.Join(settings, " "), file)
}
