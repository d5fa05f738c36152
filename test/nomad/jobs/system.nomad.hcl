variable "mode" { default = "cni/apps" }

job "system" {
  type = "system"

  group "system" {
    network {
      mode = var.mode
      port "http" { to = 8080 }
      port "fixed" {
        static = 9100
        to     = 8080
      }
    }

    service {
      name     = "system"
      provider = "nomad"
      port     = "fixed"
    }

    task "httpd" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "env | grep ^NOMAD_ >local/index.html; exec busybox httpd -f -p 8080 -h local"]
      }
      logs { disabled = true }
      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
