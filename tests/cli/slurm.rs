//! `deploy/slurm.sbatch` under a real Slurm of one node, which the test sets up on loopback.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::harness::{BINARY, Output, Scratch, Server, column, eventually, project_path};
use crate::installed;

fn configuration(folder: &Path) -> String {
    let ports = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [control, node] = ports.map(|port| port.local_addr().unwrap().port());
    let (user, folder) = (Output::of(Command::new("id").arg("-un")).stdout, folder.display());
    let user = user.trim();
    format!(
        "ClusterName=test\nSlurmctldHost=localhost(127.0.0.1)\nSlurmctldPort={control}\nSlurmdPort={node}\n\
         CommunicationParameters=NoInAddrAny,NoCtldInAddrAny\nSlurmUser={user}\nSlurmdUser={user}\n\
         AuthInfo=socket={folder}/munge.socket\nStateSaveLocation={folder}/state\nSlurmdSpoolDir={folder}/spool\n\
         SlurmctldPidFile={folder}/control.pid\nSlurmdPidFile={folder}/node.pid\nMailProg=/bin/true\n\
         ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\nReturnToService=2\n\
         SlurmdParameters=config_overrides\nNodeName=localhost NodeAddr=127.0.0.1 CPUs=3\n\
         PartitionName=all Nodes=localhost Default=YES\n"
    )
}

#[test]
#[ignore = "needs Slurm; run scripts/test-slow"]
fn three_tasks_send_one_plan_and_the_job_merges_them() {
    let controller = PathBuf::from(installed::variable("ABREAST_TEST_SLURM"));
    let scratch = Scratch::new().with_workload();
    scratch.write("slurm.conf", configuration(&scratch.path("")));
    ["state", "spool"].iter().for_each(|name| std::fs::create_dir(scratch.path(name)).unwrap());
    let folder = |program: &Path| program.parent().unwrap().display().to_string();
    let search = format!("{}:{}:{}", folder(Path::new(BINARY)), std::env::var("PATH").unwrap(), folder(&controller));
    let command = |line: &str| {
        let mut command = Command::new("env");
        command.args(crate::harness::words(line)).current_dir(scratch.path("")).env("PATH", &search);
        command.env("SLURM_CONF", scratch.path("slurm.conf")).env("LEAD_SECONDS", "10");
        command
    };
    let daemon =
        |line: &str| Server { child: command(line).stderr(Stdio::null()).spawn().unwrap(), url: String::new() };
    let at = |name: &str| scratch.path(name).display().to_string();
    Output::of(&mut command(&format!("mungekey --keyfile={}", at("munge.key")))).exits(0);
    let files = ["key-file", "socket", "pid-file", "seed-file"].into_iter().zip(["key", "socket", "pid", "seed"]);
    let files: String = files.map(|(flag, end)| format!(" --{flag}={}.{end}", at("munge"))).collect();
    let _munge = daemon(&format!("munged --foreground --force{files}"));
    eventually("munged", || scratch.path("munge.socket").exists());
    let _slurm = [daemon("slurmctld -D"), daemon("slurmd -D -N localhost")];
    eventually("an idle node", || Output::of(&mut command("sinfo --noheader --format=%t")).stdout.trim() == "idle");

    let mock = scratch.mock("");
    let script = project_path("deploy/slurm.sbatch").display().to_string();
    let job = format!(
        "sbatch --wait --ntasks=3 '{script}' w.toml --engine {} --set arrival.users=6 --set window.requests=12",
        mock.url
    );
    let ended = Output::of(&mut command(&job));
    let log = scratch.read("slurm-1.out");
    assert_eq!(ended.code, 0, "{log}");
    let merged = &scratch.json("traces/slurm-1/merged/manifest.json")["merged"];
    assert_eq!(json!([merged["shards"], merged["missing"], merged["clock_uncertainty_ns"]]), json!([3, [], 0]));
    let mut requests = scratch.table("traces/slurm-1/merged/requests.parquet");
    requests.sort_by_key(|request| request["index"].as_i64());
    assert_eq!(column(&requests, "index"), json!(Vec::from_iter(0..12)));
    assert_eq!(scratch.table("traces/slurm-1/shard-2/requests.parquet").len(), 4);
}
